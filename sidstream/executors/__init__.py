"""Executors that run a build's tasks and store their scratch arrays: on local threads or on Dask."""
