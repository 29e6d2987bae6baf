"""Reading and writing files of running statistics, without running any code in them."""
