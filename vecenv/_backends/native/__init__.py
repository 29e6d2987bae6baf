"""Batched environments of other libraries as backends: Gymnasium's, EnvPool's and ALE's."""
