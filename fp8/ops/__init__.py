"""What lies between products. Each folder has a wrapper, its torch twin for CPUs and tests, and its Triton kernel.

An operation that takes a `rounding` returns the next product's input in that form.
Decoding a small model costs more in calls to torch than in arithmetic, so the twins make few.
"""
