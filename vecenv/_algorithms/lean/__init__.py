"""SB3's policies without their Python overhead: the same torch kernels in the same order, so the same bits."""
