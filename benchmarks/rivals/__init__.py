"""The same mathematics with no custom kernel, and none of stereo_accel's code.

`plain` and `stock` are two styles of writing the operators, under the same names. The models take
a style, and read their weights from our modules, so that every contestant has the same answer.
"""
