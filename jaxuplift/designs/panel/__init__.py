"""Regions by periods: what a region would have shown without its test. It runs on the host.

design          what the stages and the answers call
grid            the rows in their cells, with `launches` and `absent` for what the cells lack
adjusting       the outcome and the rates, less what x explains in the `untested` cells
comparison      each cell less its prediction, by `kriging`, and the effect per unit
placebos        the errors of that, from the control regions
residuals       the lever and the uplift, for `fit`
scores, lift    the answers
"""
