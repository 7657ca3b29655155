"""A job: the processes that train together, and the back ends that start them."""
