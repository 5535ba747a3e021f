"""What users ask of a model or of data, in rooms by their question.

    planning        How many rows does a test need?
    diagnostics/    Can these data tell?
    effects/        How much does the treatment do?
    targeting/      Whom does it move, and who should get it?
    evaluation/     How good is a model or a policy?

Those that take data are means of the row scores in `scores/`.
"""
