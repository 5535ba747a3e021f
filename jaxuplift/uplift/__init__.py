"""From the lever to a cross-fitted uplift, and `fit`."""
