"""Every private or version-dependent torch name that shardwise uses, so that an upgrade touches one file."""
