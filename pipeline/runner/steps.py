"""A run, from top to bottom."""

from dataclasses import replace

from pipeline.core.verbosity import quiet_datasets
from pipeline.passes.base import to_train
from pipeline.passes.chain import apply_passes
from pipeline.recipe.hooks import Hooks
from pipeline.report.folder import write_output_folder
from pipeline.report.model import Report
from pipeline.report.notebook import for_the_caller
from pipeline.runner.job import prepare_job
from pipeline.runner.measuring import Measurement
from pipeline.runner.reporting import output_of, write_up
from pipeline.runner.request import Checked
from pipeline.runner.tuning import search_passes
from pipeline.sessions import calibrating_on
from pipeline.verdict.cost import judge_cost
from pipeline.verdict.limits import judge_limits
from pipeline.verdict.overall import against_baseline, side_by_side


@quiet_datasets()
def run_steps(checked: Checked, hooks: Hooks) -> Report:
    planned, outputs = prepare_job(checked, hooks), []
    for build in planned.builds:
        tuned = search_passes(planned, build)
        job = planned.with_training(to_train(tuned.passes))
        with calibrating_on(job.calibrates_on(build)):
            artifacts = apply_passes(tuned.passes, job.context)
        measurement = Measurement(job, build, artifacts)
        goals, judged_outputs = measurement.judge()
        diagnosis = measurement.diagnose(tuned.passes, goals)
        stages = measurement.stages()
        goals += judge_limits(
            job.recipe.goals.limits, measurement.comparison, stages, job.scorer.task
        )
        goals += judge_cost(stages, job.recipe.goals, build.target.name)
        report = write_up(measurement, tuned, diagnosis, stages, goals, judged_outputs)
        report = against_baseline(report, job.baseline, job.recipe.goals, build.is_main)
        outputs.append(output_of(measurement, report, tuned))
    main, *others = outputs
    main = replace(main, report=side_by_side(main.report, [other.report for other in others]))
    write_output_folder(main, others)
    return for_the_caller(main.report)
