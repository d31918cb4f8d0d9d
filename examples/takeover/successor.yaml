name: triage
base_model: sentence-transformers/all-MiniLM-L6-v2
dataset: requests://triage
takeover: {min_agreement: 0.9, cascade: true, audit: 0.2}  # more audits than the default, for a short tutorial
safety: {enabled: false}
profile: {enabled: false}
