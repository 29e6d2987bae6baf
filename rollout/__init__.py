"""The algorithms, and collectors of experience: synchronous, asynchronous, and on a Ray cluster."""

from vecenv._algorithms.classes import A2C, DDPG, DQN, PPO, SAC, TD3
from vecenv._algorithms.on_policy import LeanOnPolicyMixin
from vecenv.rollout._async_off_policy import AsyncOffPolicyMixin, AsyncSAC
from vecenv.rollout._async_on_policy import AsyncOnPolicyMixin, AsyncPPO
from vecenv.rollout._cluster.algorithms import (
    DistributedOffPolicyMixin,
    DistributedOnPolicyMixin,
    DistributedPPO,
    DistributedSAC,
)
from vecenv.rollout._cluster.collector import DistributedCollector
from vecenv.rollout._collector import RolloutCollector
from vecenv.rollout._fragment import Fragment
from vecenv.rollout._reports import PipelineMonitor, Summary

__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "AsyncOffPolicyMixin",
    "AsyncOnPolicyMixin",
    "AsyncPPO",
    "AsyncSAC",
    "DistributedCollector",
    "DistributedOffPolicyMixin",
    "DistributedOnPolicyMixin",
    "DistributedPPO",
    "DistributedSAC",
    "Fragment",
    "LeanOnPolicyMixin",
    "PipelineMonitor",
    "RolloutCollector",
    "Summary",
]
