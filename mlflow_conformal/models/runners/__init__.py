"""Models of libraries whose own calls do not give one prediction a row. None is a dependency."""
