"""Many runs: sweeps, reports and the demo."""
