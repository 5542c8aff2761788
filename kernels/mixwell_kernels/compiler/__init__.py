"""The model compiler: graph -> checked -> differentiated -> loops -> C++, with data folded into tables."""
