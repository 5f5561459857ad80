"""Plain implementations to test and measure against. They share no arithmetic with the kernels.

Each function runs one epoch, moves ``theta`` (intercept first) in place, and returns the mean cost
of the rows as it met them. ``order`` lists the rows to visit. ``residuals`` is working space, and
its length is the batch size.
"""
