"""What each of SameDiff's ops computes, by family."""
