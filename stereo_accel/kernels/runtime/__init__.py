"""What every operator shares, from a module's call down to a launch.

`backend` chooses between a kernel and its reference, `registration` makes the kernel a PyTorch
operator, and `launch` starts it with the tile that `tuning` picked. `recording` skips all that
Python when a call repeats, by replaying what `recorder` wrote down.
"""
