"""The first stage of `fit`: each population's rates π(x, k), and their errors.

saved        what the parts of a file of rates mean
result       `Rates`, which holds those parts
fitting      the stage itself, from treatment rows or from the cells of a report
curves       the rates as functions of x
deviations   how each population departs from the common curve
layout       the strata's effects on the rates
units        a population's rates in each level of the strata
errors       the unshrunk rates, their covariance and the own-observation bias
at_rows      the fitted rates, carried to the outcome rows
support      where the treatment side has data
"""
