"""From a finding to a failure that is reproduced, shrunk, diagnosed and saved."""
