"""What other libraries need to run the models of each runner."""

from pipeline.report.generating import Generating
from pipeline.report.libraries import Libraries
from pipeline.report.towers import TowerLibraries
from pipeline_runtime.signature import RunnerName

LIBRARIES: dict[RunnerName, type[Libraries]] = {
    "single_call": Libraries,
    "autoregressive": Generating,
    "two_towers": TowerLibraries,
}
