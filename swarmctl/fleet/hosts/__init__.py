"""The operator's handles on servers and replicas, alike for local and real ones, and what working with many takes."""
