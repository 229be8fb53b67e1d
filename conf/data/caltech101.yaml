name: caltech101
url: https://data.caltech.edu/records/mzrjq-6wc02/files/caltech-101.zip
