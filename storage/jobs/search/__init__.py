"""The search job. `prefilter` rules logs out by their bytes, and `said` finds the text in the events of the others."""
