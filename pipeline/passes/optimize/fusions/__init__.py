"""Rewrites into ONNX Runtime's own operators, each of which is one launch on a GPU.

They hide the layers that other passes look for, so they are applied after those. A weight may by
then be restored from int8, so they ask whether it is known, and not what it holds.
"""
