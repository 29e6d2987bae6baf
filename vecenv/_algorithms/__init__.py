"""SB3's algorithms with less Python between the kernels. Their losses and their results stay SB3's."""
