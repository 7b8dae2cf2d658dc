"""A new op, the snake activation `x + sin(frequency * x) ** 2 / frequency`."""

import numpy as np

import inferloom


def snake(x, *, frequency):
    return x + np.sin(frequency * x) ** 2 / frequency


def snake_on_torch(x, *, frequency):
    """Takes and gives tensors on the device, which saves the trip to the host and back."""
    return (frequency * x).sin_().square_().div_(frequency).add_(x)


@inferloom.hookimpl
def inferloom_ops():
    return [
        inferloom.Op(name="snake", compute=snake),
        inferloom.Kernel(op="snake", backend="torch", compute=snake_on_torch),
    ]
