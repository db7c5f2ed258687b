"""What a fit takes from its rows: sufficient statistics, and a bounded sample."""
