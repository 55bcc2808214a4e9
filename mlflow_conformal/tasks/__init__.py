"""One folder for each kind of answer. No other code asks which task it is."""
