"""Who is compared with whom. `data/design.py` says what the stages and the answers ask of each.

pooled        all populations with one another
stratified    only those that share a stratum
panel/        each region with its own past, and with the regions that are not tested
"""
