"""From scalar expressions to ordered loops, their C++, and the tables of data that it reads."""
