"""The vector environments that step: in this process, in workers, on Ray, or in another library's engine."""
