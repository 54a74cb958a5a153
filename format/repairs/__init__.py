"""Named rules that mend a refused log. They stand apart from the codecs and steps, which stay strict."""
