"""Collects experience asynchronously, on one machine or a Ray cluster."""

from vecenv.rollout._async_off_policy import AsyncOffPolicyMixin, AsyncSAC
from vecenv.rollout._async_on_policy import AsyncOnPolicyMixin, AsyncPPO
from vecenv.rollout._collector import RolloutCollector
from vecenv.rollout._distributed import DistributedCollector
from vecenv.rollout._fragment import Fragment
from vecenv.rollout._reports import PipelineMonitor, Summary

__all__ = [
    "AsyncOffPolicyMixin",
    "AsyncOnPolicyMixin",
    "AsyncPPO",
    "AsyncSAC",
    "DistributedCollector",
    "Fragment",
    "PipelineMonitor",
    "RolloutCollector",
    "Summary",
]
