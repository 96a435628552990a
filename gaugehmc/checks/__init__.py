"""Measurements that tell an exact sampler from a biased one."""
