"""Translation of user history files from one version's SIDs to another's."""
