"""How much is lost by training at the rate that `find_learning_rate` chooses."""
