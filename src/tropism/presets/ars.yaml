# With the paper's sigma of 0.01, the swimmer often settles into a slow stroke.
- when: {algo: ars, env: "Swimmer-v?"}
  set: {steps: 3_000_000, population: 8, sigma: 0.2, lr: 0.15}
