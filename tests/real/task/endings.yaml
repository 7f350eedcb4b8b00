task: endings
dataset_path: json
dataset_kwargs:
  data_files:
    test: facts.jsonl
test_split: test
output_type: generate_until
doc_to_text: start
doc_to_target: start
metric_list:
  - metric: exact_match
