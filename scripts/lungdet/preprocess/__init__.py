"""Resampling, the lung crop and the cache of resampled scans."""
