"""How good is a model or a policy?"""
