"""Quality metrics, the quality gate, a reference recommender and the HTML report."""
