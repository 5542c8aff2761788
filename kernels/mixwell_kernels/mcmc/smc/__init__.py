"""Sequential Monte Carlo, from the prior to the posterior.

One group of particles, the *pilot*, decides every temperature and tunes every move. It is then set aside.
Given those choices the other groups are independent, and each estimates the evidence without bias (Del Moral,
Doucet and Jasra 2006), so their differences give an honest error.
"""
