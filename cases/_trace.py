"""What the loop kernels compute."""


def trace_of(indices):
    """A number that tells which iterations ran, and in which order."""
    total = 1
    for index in indices:
        total = (total * 31 + index + 5) % 65521
    return total
