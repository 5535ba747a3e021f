"""How much does the treatment do: on average, by group, and in total?"""
