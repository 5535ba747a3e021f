"""Can these data tell?"""
