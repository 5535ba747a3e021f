"""From the rates to a lever on the outcome rows."""
