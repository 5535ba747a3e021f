"""From arrays, frames and reports to data."""
