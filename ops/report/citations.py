"""A methods section cites these works, each only if the experiment used it."""

from ops.display.prose import Work

CRAFTAX = Work(
    "matthews2024craftax",
    "Matthews et al., 2024",
    "inproceedings",
    {
        "author": "Matthews, Michael and Beukman, Michael and Ellis, Benjamin and Samvelyan, Mikayel and "
        "Jackson, Matthew and Coward, Samuel and Foerster, Jakob",
        "title": "{Craftax}: A Lightning-Fast Benchmark for Open-Ended Reinforcement Learning",
        "booktitle": "International Conference on Machine Learning ({ICML})",
        "year": "2024",
    },
)
AWR = Work(
    "peng2019advantage",
    "Peng et al., 2019",
    "article",
    {
        "author": "Peng, Xue Bin and Kumar, Aviral and Zhang, Grace and Levine, Sergey",
        "title": "Advantage-Weighted Regression: Simple and Scalable Off-Policy Reinforcement Learning",
        "journal": "arXiv preprint arXiv:1910.00177",
        "year": "2019",
    },
)
PPO = Work(
    "schulman2017proximal",
    "Schulman et al., 2017",
    "article",
    {
        "author": "Schulman, John and Wolski, Filip and Dhariwal, Prafulla and Radford, Alec and Klimov, Oleg",
        "title": "Proximal Policy Optimization Algorithms",
        "journal": "arXiv preprint arXiv:1707.06347",
        "year": "2017",
    },
)
IQL = Work(
    "kostrikov2021offline",
    "Kostrikov et al., 2021",
    "article",
    {
        "author": "Kostrikov, Ilya and Nair, Ashvin and Levine, Sergey",
        "title": "Offline Reinforcement Learning with Implicit {Q}-Learning",
        "journal": "arXiv preprint arXiv:2110.06169",
        "year": "2021",
    },
)
CRAFTLINE = Work(
    "craftline",
    "The Craftline authors, 2026",
    "misc",
    {"author": "{The Craftline authors}", "title": "{Craftline}", "howpublished": "Software", "year": "2026"},
)
