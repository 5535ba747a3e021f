"""Row scores, their means and the errors of those: what every answer from data rests on."""
