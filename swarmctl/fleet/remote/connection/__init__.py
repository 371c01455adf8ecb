"""From an SSH login to a running helper, and the calls and tunnels that go through it."""
