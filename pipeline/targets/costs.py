"""What each unit of a network's work costs. ``python -m benchmarks.costs`` fits it."""

from collections.abc import Mapping

Costs = Mapping[str, tuple[float, float]]
"""Nanoseconds in float and in int8, for each unit that ``passes/quantize/work.py`` counts."""

LANES = 16
"""The channels that the integer kernels take at once."""

# Two threads of an AMD EPYC. The units overlap, so only their sum means much.
AVX2: Costs = {
    "conversions": (0, 3.58e3),
    "converted_values": (0.11, 0.381),
    "convolutions": (5.56e3, 6.32e3),
    "depthwise_products": (0.0309, 0.0413),
    "depthwise_results": (0.0524, 0),
    "gates": (0.439, 0.941),
    "hard_gates": (0.0739, 0.319),
    "idle_products": (0.00121, 0.0292),
    "linear_products": (0.0114, 0.00563),
    "linear_rows": (0, 2.38),
    "linear_values": (0.22, 0.227),
    "other_nodes": (2.46e3, 2.1e3),
    "patch_values": (0.0743, 0.192),
    "pooled_values": (0.268, 0.524),
    "products": (0.0138, 0.00231),
    "ragged_results": (0.165, 0.399),
    "results": (0, 0.145),
    "scaled_values": (0.272, 0.0457),
    "sums": (0.537, 0.898),
    "weights": (0.22, 0.253),
}

# Two threads of an Intel Xeon.
AMX: Costs = {
    "conversions": (5e3, 0),
    "converted_values": (0.574, 0.249),
    "convolutions": (2.39e3, 0),
    "depthwise_products": (0.0101, 0.0453),
    "depthwise_results": (0.453, 0.0465),
    "gates": (0.465, 1.33),
    "hard_gates": (0.187, 0.554),
    "idle_products": (0.0516, 0),
    "linear_products": (0.0146, 0.00191),
    "linear_rows": (0, 0.409),
    "linear_values": (0.563, 0.679),
    "other_nodes": (7.1e3, 7.96e3),
    "patch_values": (0.138, 0.205),
    "pooled_values": (0.281, 0.733),
    "products": (0.0105, 0.00015),
    "ragged_results": (0.296, 1.03),
    "results": (0, 0.154),
    "scaled_values": (0.636, 0.18),
    "sums": (1.04, 1.54),
    "weights": (0.375, 0.264),
}

# One file serves CPUs of both kinds, and those with VNNI alone lie between them.
X86 = (AVX2, AMX)
