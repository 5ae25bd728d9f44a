"""The session options under which the final model is fastest."""

from collections.abc import Sequence

from pipeline.core.artifact import Artifact
from pipeline.evaluate.settings import SettingsTrial, fastest_settings
from pipeline.hooks.registry import Registry
from pipeline.passes.base import Pass
from pipeline.sessions import Settings
from pipeline_runtime.batching import Arrays


@Registry.register_pass("tune_runtime")
class TuneRuntime(Pass):
    """Measures ONNX Runtime's session options on the final model, and uses the fastest."""

    changes_model = False
    needs_one_call = True

    def tune_session(
        self, final: Artifact, start: Settings, batches: Sequence[Arrays], vary_threads: bool
    ) -> tuple[Settings, list[SettingsTrial]]:
        return fastest_settings(final.model_path, start, batches, vary_threads)
