data { int N; int K; int J; array[N] int y_cat; vector[N] y; array[J] int sizes; }
parameters { vector<lower=0, upper=1>[J] rate; real greed; }
model {
  int start = 0;
  for (j in 1:J) {
    vector[4] worth = rep_vector(0, 4);
    for (t in 1:sizes[j]) {
      int choice = y_cat[start + t];
      target += categorical_logit_lpmf(choice | greed * worth);
      worth[choice] += rate[j] * (y[start + t] - worth[choice]);
    }
    start += sizes[j];
  }
}
