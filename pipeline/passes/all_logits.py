"""Making a language model give the logits of every token, as other libraries expect."""

from pipeline.core.artifact import PassResult
from pipeline.hooks.registry import Registry
from pipeline.passes.base import Pass, PassRun
from pipeline_runtime.generation.rules import LOGITS_TO_KEEP

_ALL = 2**31


@Registry.register_pass("all_logits")
class AllLogits(Pass):
    """Lets Optimum score a text, and onnxruntime-genai speculate. Their prompts get slower."""

    comes_last = True

    def apply(self, run: PassRun) -> PassResult:
        import onnx_ir as ir

        from pipeline.graph.edit import ints
        from pipeline.graph.files import load_model, save_model

        model = load_model(run.source)
        if (keep := model.graph.initializers.get(LOGITS_TO_KEEP)) is None:
            return PassResult(declined="it is no language model that optimize gave more_logits")
        keep.const_value = ir.tensor(ints(_ALL), name=LOGITS_TO_KEEP)
        batch, _, vocabulary = model.graph.outputs[0].shape or (None,) * 3
        model.graph.outputs[0].shape = ir.Shape([batch, "kept", vocabulary])
        save_model(model, run.output)
        return PassResult()
