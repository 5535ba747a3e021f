"""Whom does it move, why, and who should get it?"""
